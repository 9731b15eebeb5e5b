# For the Makefiles that compare detectors. Each run has a name, and they set for it:
#   $(call dataset,NAME)    the dataset
#   $(call network,NAME)    --arch and its options
#   $(call tags,NAME)       the tags of its scores
# TRAIN holds the options that all runs share.
TEST ?= val
PROTOCOL ?= dense
# Every run is repeated with each seed. With several, each gain has its 95% interval.
SEEDS ?= 0
# Options for reading DATA, such as --rename DontCare=__ignore__.
READ ?=
# Options for uavcv split, to replace DATA's own splits, such as --ratio 75,25 --group '^B..'.
SPLIT ?=
# More options for train detector, such as --device 0,1.
OPTIONS ?=

include $(dir $(lastword $(MAKEFILE_LIST)))common.mk

INPUT := $(call remember,input,echo $(PREPARE) $(READ) $(SPLIT); $(call content,$(DATA)))
TRAINING := $(call remember,training,echo $(TRAIN) $(OPTIONS))
SCORING := $(call remember,scoring,echo $(TEST) $(PROTOCOL))
# What the example prepares its data from, and the prerequisite of that.
SOURCE = $(if $(SPLIT),$(WORK)/split,"$(DATA)" $(READ))
SOURCE_STAMP := $(if $(SPLIT),$(WORK)/split/.uavcv.json,$(INPUT))

# Files are named SEED/NAME. The tables are remade when SEEDS changes.
REPEATS := $(call remember,seeds,echo $(SEEDS))
scores = $(foreach seed,$(SEEDS),$(1:%=$(WORK)/scores/$(seed)/%.json)) $(REPEATS)
OVER = seed
COMPARE = uavcv compare $(filter %.json,$^) --over $(OVER) -o $@
baseline = --baseline $(1) $(if $(word 2,$(SEEDS)),--interval)
DETECT = uavcv detect $(call dataset,$(*F))/$(TEST) -m $< --conf 0.01 $(CORES) -o $@

.PHONY: all clean

clean:
	rm -rf $(addprefix $(WORK)/,split data control models found scores *.md *.txt)

$(WORK)/split/.uavcv.json: $(INPUT)
	uavcv split "$(DATA)" $(READ) $(SPLIT) --to coco --force -q -o $(@D)/

# A run that was killed resumes, unless the settings or the data have changed since.
$(WORK)/models/%.onnx: $(WORK)/data/.uavcv.json $(TRAINING)
	uavcv train detector $(call dataset,$(*F)) $(call network,$(*F)) $(TRAIN) --seed $(*D) $(OPTIONS) $(CORES) \
		$$([ $(@:.onnx=.resume) -nt $< ] && [ $(@:.onnx=.resume) -nt $(TRAINING) ] && echo --resume) \
		-o $@ >/dev/null

$(WORK)/found/%.geojsonl: $(WORK)/models/%.onnx $(SCORING)
	$(DETECT)

$(WORK)/scores/%.json: $(WORK)/found/%.geojsonl
	uavcv eval $< --truth $(call dataset,$(*F)) --split $(TEST) --protocol $(PROTOCOL) \
		$(addprefix --tag ,$(call tags,$(*F)) seed=$(*D)) -o $@ >/dev/null
