# Trains the bundled tree-crown model on a CPU. It needs uavcv with the `ml` extra on the PATH.
#
#   make model     work/tree-crowns.onnx
#   make scores    scores on held-out data, before the last stage trains on that too
DATA ?= ../../../shared/data
DATASETS ?= ../../../datasets
THRESHOLD ?= 0.35
# Of each stage, and of the teacher.
EPOCHS ?= 44 3.5 11 2 1
TEACHER_EPOCHS ?= 1.7

CREDIT := NEON airborne imagery, labelled by Weinstein et al. and in Tree-Top-View v6 (CC BY 4.0); \
Forest Damages - Larch Casebearer, by the Swedish Forest Agency (CDLA-Permissive); \
oil palms from Roboflow Universe, and USGS imagery from UC Merced Land Use with model-labelled \
crowns (public domain)
TRAIN := uavcv train detector --gsd 0.1 --set checks=0 --set modality=rgb --set backbone_lr=0.6 \
	--set weight_decay=0.02 --set nms_iou=0.3 --set threshold=$(THRESHOLD)
WIDE := --imgsz 256 --set color=1 --set hue=0.3 --set mosaic=0.3
# A reduced crop holds more boxes, so the mean box is smaller than the mean zoom implies, and the
# network learns to split large crowns. From the third stage on, the zoom of the mean box is 1.
NARROW := --imgsz 320 --set color=0.8 --set hue=0.25 --set mosaic=0.1 --set zoom_min=0.8 --set zoom_max=1.6 \
	--set min_visible=0.5 --set freeze=1 --batch 16

.PHONY: model scores
.SECONDARY:

model: work/tree-crowns.onnx

scores: work/holdout.onnx work/teacher.onnx
	python score.py work/drones $^

work/neon/data.yaml: prepare.py tighten.py
	python prepare.py $(DATA) $(@D)

work/drones/data.yaml: prepare_drones.py composites.py tighten.py urban-crowns.csv
	python prepare_drones.py $(DATA) $(DATASETS) $(@D) --holdout

work/all/data.yaml: prepare_drones.py composites.py tighten.py urban-crowns.csv
	python prepare_drones.py $(DATA) $(DATASETS) $(@D)

# Each stage continues from the one before.
work/1.onnx: work/neon/data.yaml
	$(TRAIN) $< --arch crowns $(WIDE) --set zoom_min=0.45 --set zoom_max=1.35 \
		--set epochs=$(word 1,$(EPOCHS)) -o $@

work/2.onnx: work/drones/data.yaml work/1.onnx
	$(TRAIN) $< --weights work/1.pt $(WIDE) --set zoom_min=0.4 --set zoom_max=2 --lr 0.0015 \
		--set freeze=1 --batch 16 --seed 1 --set epochs=$(word 2,$(EPOCHS)) -o $@

work/3.onnx: work/drones/data.yaml work/2.onnx
	$(TRAIN) $< --weights work/2.pt $(NARROW) --lr 0.001 --seed 2 --set epochs=$(word 3,$(EPOCHS)) -o $@

# A head on frozen DINOv2 features. It is too slow to bundle, and labels more imagery.
work/teacher.onnx: work/drones/data.yaml work/3.onnx
	uavcv train detector $< --arch crowns-dino --weights work/3.pt --gsd 0.1 --set scale=1.5 \
		--set paste=0 --set rotate=0 --set mosaic=0.1 --set color=0.6 --set zoom_min=0.8 --lr 0.003 \
		--set nms_iou=0.3 --set threshold=$(THRESHOLD) --set epochs=$(TEACHER_EPOCHS) -o $@

work/distilled/data.yaml: work/teacher.onnx distill.py
	python distill.py $< $(DATA) $(DATASETS) $(@D)

work/4.onnx: work/drones/data.yaml work/distilled/data.yaml
	$(TRAIN) $^ --weights work/3.pt $(NARROW) --lr 0.001 --seed 3 --set epochs=$(word 4,$(EPOCHS)) -o $@

work/5.onnx: work/all/data.yaml work/distilled/data.yaml work/4.onnx
	$(TRAIN) $(filter %.yaml,$^) --weights work/4.pt $(NARROW) --lr 0.0005 --seed 4 \
		--set epochs=$(word 5,$(EPOCHS)) -o $@

work/holdout.onnx: work/4.onnx
work/tree-crowns.onnx: work/5.onnx
# A slight reduction offsets what remains of the bias toward small boxes.
work/holdout.onnx work/tree-crowns.onnx:
	python ../bundle_model.py $(^:.onnx=.pt) $@ scale=0.875 min_object_px=26 training_data="$(CREDIT)"
