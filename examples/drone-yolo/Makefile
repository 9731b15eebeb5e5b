# The Drone-YOLO paper's comparison and ablation, on any dataset of boxes with train and val splits.
# It needs uavcv with the `ml` extra.
#
#   make DATA=/path/to/VisDrone               the paper's settings; days on a GPU
#   make nano DATA=... EPOCHS=10 SEEDS='0 1 2'    only work/nano.md
#   make -j2 QUICK=1                          nano networks for half an epoch; minutes on a CPU
#
# It writes work/comparison.md, work/classes.md, work/ablation.md and work/sizes.txt. work/nano.md
# has the nano networks and a control, which is YOLOv8n trained by Ultralytics itself, each on whole
# images at 640 px and on windows. The paper's mAP is a plain mean over classes, as with the default
# PROTOCOL; PROTOCOL=visdrone gives the challenge's.
DATA ?= ../../../shared/data/aerial-cars-yolo
WORK ?= work

ifdef QUICK
SCALE ?= nano
MODELS ?= yolov8n drone-yolo-nano
TRAIN := --from-scratch --imgsz 192 --set epochs=0.5 --set checks=0
CONTROL ?= imgsz=192 epochs=1
else
SCALE ?= large
MODELS ?= $(addprefix yolov5,s m) $(addprefix yolov8,n s m l) \
	$(addprefix drone-yolo-,nano tiny small medium large)
EPOCHS ?= 300
TRAIN := --preset drone-yolo --epochs $(EPOCHS)
# Options for yolo train, such as time=3 for an equal number of hours.
CONTROL ?= imgsz=640 epochs=$(EPOCHS)
endif
NANO ?= yolov8n drone-yolo-nano control
# Each adds one part to the one before. The last is the whole network.
ABLATION ?= baseline head head+sandwich drone-yolo-$(SCALE)

without.baseline := p2 sandwich repvgg
without.head := sandwich repvgg
without.head+sandwich := repvgg
network = --arch $(if $(without.$(1)),drone-yolo-$(SCALE) $(without.$(1):%=--set %=false),$(1))
dataset = $(WORK)/data
tags = model=$(basename $(1)) view=$(or $(subst .,,$(suffix $(1))),default)

all: $(addprefix $(WORK)/,comparison.md classes.md ablation.md nano.md sizes.txt)

.PHONY: nano
nano: $(WORK)/nano.md

include $(dir $(lastword $(MAKEFILE_LIST)))../detectors.mk

# The COCO format preserves ignored regions.
$(WORK)/data/.uavcv.json: $(SOURCE_STAMP)
	uavcv convert $(SOURCE) --to coco --force -q -o $(@D)/ >/dev/null

# The control gets its own copy, since Ultralytics rewrites images and adds caches.
$(WORK)/control/data/.uavcv.json: $(WORK)/data/.uavcv.json
	uavcv convert $(<D) --to yolo --force -q -o $(@D)/ >/dev/null

# Ultralytics stays offline: the empty font and amp=False prevent two downloads.
$(WORK)/models/%/control.onnx: $(WORK)/control/data/.uavcv.json $(call remember,controlling,echo $(CONTROL))
	mkdir -p $(@D) $(WORK)/control/Ultralytics && touch $(WORK)/control/Ultralytics/Arial.ttf
	cd $(WORK)/control && YOLO_OFFLINE=1 YOLO_AUTOINSTALL=false YOLO_CONFIG_DIR="$$PWD" \
		yolo detect train model=yolov8n.yaml data=data/data.yaml project="$$PWD" name=seed-$* exist_ok=True \
		pretrained=False amp=False plots=False batch=8 optimizer=SGD seed=$* $(CONTROL) >&2
	uavcv export $(WORK)/control/seed-$*/weights/best.pt --format onnx -o $@ >/dev/null

$(WORK)/found/%.whole.geojsonl: $(WORK)/models/%.onnx $(SCORING)
	$(DETECT) --whole

$(WORK)/found/%.windows.geojsonl: $(WORK)/models/%.onnx $(SCORING)
	$(DETECT) --tile 640

$(WORK)/nano.md: $(call scores,$(NANO:=.whole) $(NANO:=.windows))
	$(COMPARE) --rows model --cols view --metric map50,map $(call baseline,model=$(firstword $(NANO)))

$(WORK)/comparison.md: $(call scores,$(MODELS))
	$(COMPARE) --rows model --metric map50,map75,map

$(WORK)/classes.md: $(call scores,$(MODELS))
	$(COMPARE) --rows model --cols class --metric map50

$(WORK)/ablation.md: $(call scores,$(ABLATION))
	$(COMPARE) --rows model --metric map50,map75,map $(call baseline,model=$(firstword $(ABLATION)))

# Last, so that no training disturbs the latencies.
$(WORK)/sizes.txt: $(WORK)/comparison.md $(WORK)/ablation.md $(WORK)/nano.md
	uavcv models $(MODELS) --classes 10 --bench >$@
