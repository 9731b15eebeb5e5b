# The wildfire paper's Tables 2 to 7: three detectors in six color spaces. DATA is a dataset of
# boxes with train and val splits, preferably of camera RAW images. It needs uavcv with `ml`.
#
#   make DATA=/path/to/forest TEST=test    the paper's settings; days on a GPU
#   make -j2 QUICK=1                       a few steps on small crops; minutes on a CPU
#   make SHORT=1 SPACES=srgb DATA=/path/to/larch SPLIT="--ratio 75,25 --group '^B..'" SEEDS='0 1 2'
#                                          small networks on larch, by stand; a CPU hour a seed
#
# It writes work/classes.md, work/map50.md, work/mar.md, work/gains.md and work/sizes.txt.
DATA ?= ../../../shared/data/neon-trees-voc
WORK ?= work
SPACES ?= srgb linear log xyz lms dlog
MODELS ?= ddq co-detr yolo11n

ifdef QUICK
TRAIN := --imgsz 128 --batch 4 --set epochs=0.4 --set checks=0 --set normalize=true
SMALL := --set width=64 --set layers=2 --set queries=50
start = $(if $(filter yolo%,$(1)),--from-scratch,$(SMALL))
else ifdef SHORT
PREPARE := --width 320
TRAIN := --imgsz 160 --epochs 2 --optimizer adamw --set checks=0
start = $(if $(filter yolo%,$(1)),--from-scratch,--set queries=100)
else
PREPARE := --preset paper
TRAIN := --preset wildfire
endif

model = $(firstword $(subst _, ,$(1)))
space = $(lastword $(subst _, ,$(1)))
network = --arch $(call model,$(1)) $(call start,$(1))
dataset = $(WORK)/data/$(call space,$(1))
tags = model=$(call model,$(1)) space=$(call space,$(1))
RUNS := $(foreach name,$(MODELS),$(SPACES:%=$(name)_%))

all: $(addprefix $(WORK)/,classes.md map50.md mar.md gains.md sizes.txt)

include $(dir $(lastword $(MAKEFILE_LIST)))../detectors.mk

# Each image is developed once, for all the spaces.
$(WORK)/data/.uavcv.json: $(SOURCE_STAMP)
	uavcv colorspace $(SOURCE) --to srgb,linear,log,xyz,lms,dlog $(PREPARE) --labels-to coco \
		--force -q -o $(@D)/ >/dev/null
	touch $@

$(WORK)/classes.md: $(call scores,$(RUNS))
	$(COMPARE) --rows model,class --cols space --metric map50

$(WORK)/map50.md $(WORK)/mar.md: $(WORK)/%.md: $(call scores,$(RUNS))
	$(COMPARE) --rows model --cols space --metric $* $(call baseline,space=$(firstword $(SPACES)))

$(WORK)/gains.md: OVER = model,seed
$(WORK)/gains.md: $(call scores,$(RUNS))
	$(COMPARE) --rows space --metric map50,mar --relative \
		$(call baseline,space=$(firstword $(SPACES)))

# Last, so that no training disturbs the latencies.
$(WORK)/sizes.txt: $(WORK)/classes.md
	uavcv models $(MODELS:%=$(WORK)/models/$(firstword $(SEEDS))/%_$(firstword $(SPACES)).onnx) --bench >$@
	uavcv models $(MODELS) --classes 4 $(if $(QUICK),--imgsz 128) >>$@
