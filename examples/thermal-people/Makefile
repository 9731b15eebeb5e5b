# Trains the bundled thermal model on a CPU. It needs uavcv with the `ml` extra on the PATH.
#
#   make model     work/thermal-people.onnx
#   make scores    its scores on the published val split
DATASETS ?= ../../../datasets
THRESHOLD ?= 0.35
# Of each stage.
EPOCHS ?= 1.5 4 0.8

CREDIT := HIT-UAV, by Suo et al., 2023 (CC BY 4.0)
TRAIN := uavcv train detector --gsd native --batch 16 --set checks=0 \
	--set modality=thermal --set weight_decay=0.02 --set backbone_lr=0.75 --set palette=0.35 \
	--set mosaic=0.6 --set focus=0.8 --set nms_iou=0.5

.PHONY: model scores
.SECONDARY:

model: work/thermal-people.onnx

scores: work/thermal-people.onnx
	python score.py $< work/data

work/data/data.yaml: prepare.py
	python prepare.py $(DATASETS)/hit-uav/voc $(@D)

# Small crops learn the objects quickly. The second stage sees more background.
work/1.onnx: work/data/data.yaml
	$(TRAIN) work/data --arch crowns --imgsz 192 --set color=0.4 --set turn=0.1 --set zoom_min=1.05 \
		--set zoom_max=1.75 --set epochs=$(word 1,$(EPOCHS)) -o $@

work/2.onnx: work/1.onnx
	$(TRAIN) work/data --weights work/1.pt --imgsz 224 --lr 0.0015 --seed 1 --set color=0.3 --set turn=0 \
		--set zoom_min=1.25 --set zoom_max=1.8 --set epochs=$(word 2,$(EPOCHS)) -o $@

# People are about 15 px across, so frames are enlarged.
work/miner.onnx: work/2.onnx
	python ../bundle_model.py work/2.pt $@ scale=1.5

work/errors/data.yaml: work/miner.onnx mine.py
	python mine.py $< work/data $(@D)

# Each crop is a mosaic, so that it holds up to four errors.
work/3.onnx: work/errors/data.yaml
	$(TRAIN) work/errors --weights work/2.pt --imgsz 256 --lr 0.001 --seed 2 --set color=0.3 --set turn=0 \
		--set palette=0.4 --set mosaic=1 --set focus=0.5 --set zoom_min=1.35 --set zoom_max=1.9 \
		--set epochs=$(word 3,$(EPOCHS)) -o $@

# A frame fits in one window.
work/thermal-people.onnx: work/3.onnx
	python ../bundle_model.py work/3.pt $@ threshold=$(THRESHOLD) scale=1.5 tile_px=1024 training_data="$(CREDIT)"
