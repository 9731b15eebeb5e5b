# The fallen-fruit paper's Tables 3 to 5, on any dataset of boxes with train and val splits. It needs
# uavcv with the `ml` extra.
#
#   make DATA=/path/to/pears TEST=test    the paper's settings; days on a GPU
#   make -j2 QUICK=1                      a few steps on small crops; minutes on a CPU
#   make work/ablation.md SHORT=1 DATA=/path/to/hit-uav/voc READ='--rename DontCare=__ignore__' SEEDS='0 1 2'
#                                         each module alone and all three; under a CPU hour a seed
#
# It writes work/ablation.md, work/attention.md, work/comparison.md and work/sizes.txt. Every network
# starts from random weights, as none are published for the paper's own. The train split is augmented
# sixfold, except under QUICK and SHORT, so pass tiles that are not augmented yet.
DATA ?= ../../../shared/data/neon-treetops-yolo
WORK ?= work

ifdef QUICK
OTHERS ?= yolov8n yolo11n
PREPARE := convert
TRAIN := --from-scratch --imgsz 128 --set epochs=0.4 --set checks=0
else ifdef SHORT
OTHERS ?= yolov8n yolo11n
ABLATION ?= baseline shape bifpn ca shape+bifpn+ca
PREPARE := convert
TRAIN := --from-scratch --imgsz 128 --batch 16 --set epochs=0.4 --set checks=0 \
	--set focus=0.9 --set mosaic=0 --set turn=0 --set zoom_min=0.9
else
OTHERS ?= yolov8n yolov9s yolov10n yolo11n
PREPARE := augment --preset paper
TRAIN := --from-scratch --preset fallen-fruit
endif
# A name lists the parts that are added to the paper's YOLOv12n.
ABLATION ?= baseline shape bifpn ca shape+bifpn shape+ca bifpn+ca shape+bifpn+ca
ATTENTION ?= eca cbam simam ca

part = $(filter $(2),$(subst +, ,$(1)))
switches = --set shape_iou=$(if $(call part,$(1),shape),true,false) \
	--set bifpn=$(if $(call part,$(1),bifpn),true,false) \
	--set attention=$(or $(call part,$(1),ca eca cbam simam),none)
network = --arch $(if $(filter yolo%,$(1)),$(1),fruit-yolo12n $(call switches,$(1)))
dataset = $(WORK)/data
tags = model=$(1)
TABLE = $(COMPARE) --rows model --metric map50,precision,recall,f1

all: $(addprefix $(WORK)/,ablation.md attention.md comparison.md sizes.txt)

include $(dir $(lastword $(MAKEFILE_LIST)))../detectors.mk

$(WORK)/data/.uavcv.json: $(SOURCE_STAMP)
	uavcv $(PREPARE) $(SOURCE) --to coco --force -q -o $(@D)/ >/dev/null

$(WORK)/ablation.md: $(call scores,$(ABLATION))
	$(TABLE) $(call baseline,model=$(firstword $(ABLATION)))

$(WORK)/attention.md: $(call scores,$(ATTENTION))
	$(TABLE)

$(WORK)/comparison.md: $(call scores,$(OTHERS) $(sort $(firstword $(ABLATION)) $(lastword $(ABLATION))))
	$(TABLE)

$(WORK)/sizes.txt: $(TRAINING)
	uavcv models $(OTHERS) fruit-yolo12n --classes 1 >$@
