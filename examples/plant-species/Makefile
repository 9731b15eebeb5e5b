# The plant-species paper's experiments. They need uavcv with the `ml` extra.
#
#   make DATA=/path/to/classes    work/table-1.md to table-3.md; DATA has a directory per class
#   make table-1 DATA=...         four enhancements by four heads
#   make table-2                  the SVM on three classes of UC Merced, which are also the default DATA
#   make table-3 DATA=...         time and memory. Leave out -j for this one.
#   make by-group DATA=/path/to/larch    table 1 on labeled objects, with each GROUP held out in turn
DATA ?=
MERCED ?= ../../../shared/data/ucmerced-classes
CLASSES ?= denseresidential mediumresidential mobilehomepark
WORK ?= work
BACKBONE ?= vgg16
# As uavcv enhance --weights takes it. The default is downloaded from GitHub.
UPSCALER ?= esrgan
NETWORKS ?= vgg16 resnet50 inception_v3 densenet121 efficientnet_b0 mobilenetv2_100
EPOCHS ?= 10
# For by-group: the part of an image's name that identifies its stand, and the objects of each stand.
GROUP ?= ^[^_]+
COUNT ?= 100

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
include $(HERE)../common.mk

SET := $(WORK)/$(if $(DATA),own,merced)
INPUTS := base esrgan esrgan+clahe esrgan+wb
HEADS := rf svm xgboost mlp
DESCRIBING := $(call remember,describing,echo $(BACKBONE); $(call content,$(BACKBONE)))
UPSCALING := $(call remember,upscaling,echo $(UPSCALER); $(call content,$(UPSCALER)))
TUNING := $(call remember,tuning,echo $(EPOCHS))
SPLIT = --ratio 80,20 --force -q -o $(@D)/
COMPARE = uavcv compare $^ -o $@

.PHONY: all table-1 table-2 table-3 by-group
all: table-1 table-2 table-3
table-1 table-2 table-3 by-group: %: $(WORK)/%.md

# The images

$(WORK)/own/base/.uavcv.json: $(call remember,own,$(call content,$(DATA)))
	uavcv split "$(DATA)" $(SPLIT)

$(WORK)/merced/base/.uavcv.json: $(call remember,merced,echo $(CLASSES); $(call content,$(MERCED)))
	rm -rf $(WORK)/merced/chosen
	for name in $(CLASSES); do mkdir -p $(WORK)/merced/chosen/$$name && \
		find -L "$(MERCED)" -type f -path "*/$$name/*" -exec cp {} $(WORK)/merced/chosen/$$name \; ; done
	uavcv split $(WORK)/merced/chosen $(SPLIT)

$(WORK)/objects/base/.uavcv.json: $(call remember,objects,echo '$(GROUP)' $(COUNT); $(call content,$(DATA)))
	rm -rf $(@D)
	python3 $(HERE)sample_objects.py "$(DATA)" $(WORK)/objects/chosen '$(GROUP)' $(COUNT)
	uavcv convert $(WORK)/objects/chosen --to folders -q -o $(@D)/ >/dev/null
	rm -r $(WORK)/objects/chosen

%/esrgan/.uavcv.json: %/base/.uavcv.json $(UPSCALING)
	rm -rf $(@D)
	uavcv enhance $(<D) --steps esrgan --weights "$(UPSCALER)" --format png $(CORES) -o $(@D)/ >/dev/null

# Their features, once for all the heads

FEATURES = uavcv features $(<D) --backbone "$(BACKBONE)" $(CORES) -o $@

%/base.npz: %/base/.uavcv.json $(DESCRIBING)
	$(FEATURES)

%/esrgan.npz: %/esrgan/.uavcv.json $(DESCRIBING)
	$(FEATURES)

%/esrgan+clahe.npz: %/esrgan/.uavcv.json $(DESCRIBING)
	$(FEATURES) --steps clahe

%/esrgan+wb.npz: %/esrgan/.uavcv.json $(DESCRIBING)
	$(FEATURES) --steps wb

define head
%.$(1).json: %.npz
	uavcv train classifier $$< --head $(1) $$(CORES) --tag input=$$(*F) --tag head=$(1) --json -o $$*.$(1).clf >$$@
endef
$(foreach name,$(HEADS),$(eval $(call head,$(name))))

%.groups.jsonl: %.npz
	python3 $(HERE)score_groups.py $< '$(GROUP)' $(HEADS) >$@

# Whole runs, from the images and with no cached features

TIMED = python3 $(HERE)timed.py $(<D) $(basename $@).clf

$(SET)/timed/tuned-%.json: $(SET)/base/.uavcv.json $(TUNING)
	mkdir -p $(@D) && $(TIMED) "$*, whole" --backbone $* --head finetune --epochs $(EPOCHS) >$@

$(SET)/timed/head-%.json: $(SET)/base/.uavcv.json $(DESCRIBING)
	mkdir -p $(@D) && $(TIMED) "$(notdir $(BACKBONE)) + $*" --backbone "$(BACKBONE)" --head $* >$@

# The tables

$(WORK)/table-1.md: $(foreach input,$(INPUTS),$(HEADS:%=$(SET)/$(input).%.json))
	$(COMPARE) --rows input,head --metric accuracy,f1,recall,precision

$(WORK)/by-group.md: $(INPUTS:%=$(WORK)/objects/%.groups.jsonl)
	$(COMPARE) --rows input --cols head --over object --metric accuracy --baseline input=base --interval

$(WORK)/table-2.md: $(INPUTS:%=$(WORK)/merced/%.svm.json)
	$(COMPARE) --rows input --metric accuracy,f1,recall,precision

$(WORK)/table-3.md: $(NETWORKS:%=$(SET)/timed/tuned-%.json) $(patsubst %,$(SET)/timed/head-%.json,svm rf xgboost)
	$(COMPARE) --rows model --metric train_s,classify_s,peak_gb,accuracy,f1
