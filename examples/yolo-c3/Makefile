# The YOLO-C3 paper's experiment on any dataset of polygons or masks: a color table, a detector and
# their fusion, each evaluated on held-out folds. It needs uavcv with the `ml` extra.
#
#   make -j2 DATA=/path/to/dataset    everything, into work/
#   make table DATA=...               only the color table, which needs no training
#
# work/table-3.txt to table-7.md correspond to the paper's Tables 3 to 7, and work/summary.md compares
# all the methods. The confusion matrices are work/plots/METHOD-FOLD/confusion.png.
DATA ?= ../../../shared/data/tyrol-roofs-yoloseg
WORK ?= work
FOLDS ?= 5
# More options for split, such as --group folder.
SPLIT ?=
ARCH ?= yolo11n-seg
IMGSZ ?= 640
EPOCHS ?= 100
# A .pt file, or `none` for random weights. By default, the published ones are downloaded.
WEIGHTS ?=

START := $(if $(filter none,$(WEIGHTS)),--from-scratch,$(if $(WEIGHTS),--weights "$(WEIGHTS)"))
# The threshold is the paper's and the last weights are kept, so that the held-out fold influences neither.
TRAIN := --arch $(ARCH) --imgsz $(IMGSZ) --epochs $(EPOCHS) $(START) --set threshold=0.45 --set checks=0

include $(dir $(lastword $(MAKEFILE_LIST)))../common.mk

SPLITTING := $(call remember,splitting,echo $(FOLDS) $(SPLIT); $(call content,$(DATA)))
TRAINING := $(call remember,training,echo $(TRAIN); cksum "$(WEIGHTS)" 2>/dev/null)

NUMBERS := $(shell seq $(FOLDS))
SPLITS := $(WORK)/folds/.uavcv.json
scores = $(foreach method,$(1),$(NUMBERS:%=$(WORK)/scores/$(method)-%.json))
COMPARE = uavcv compare $^ --over fold -o $@

.PHONY: all table clean

all: table $(addprefix $(WORK)/,table-6.md table-7.md outlines.md summary.md)
table: $(addprefix $(WORK)/,table-3.txt table-4.txt table-5.md)

clean:
	rm -rf $(addprefix $(WORK)/,folds models found scores plots table-* palette.png outlines.md summary.md)

$(SPLITS): $(SPLITTING)
	uavcv split "$(DATA)" --folds $(FOLDS) $(SPLIT) --to coco --force -q -o $(@D)/
	mkdir -p $(addprefix $(WORK)/,models found scores)

# Training on each fold

$(WORK)/models/%.lct: $(SPLITS)
	uavcv lct build $(WORK)/folds/fold-$* $(CORES) -o $@ >/dev/null

$(WORK)/models/%.onnx: $(SPLITS) $(TRAINING)
	uavcv train detector $(WORK)/folds/fold-$* $(TRAIN) $(CORES) -o $@ >/dev/null

# Predictions on the held-out images

$(WORK)/found/paper-%.geojsonl: $(WORK)/models/%.lct
	uavcv classify $(WORK)/folds/fold-$*/val -m $< --preset paper $(CORES) -o $@

$(WORK)/found/table-%.geojsonl: $(WORK)/models/%.lct
	uavcv classify $(WORK)/folds/fold-$*/val -m $< $(CORES) -o $@

$(WORK)/found/all-%.geojsonl: $(WORK)/models/%.onnx
	uavcv detect $(WORK)/folds/fold-$*/val -m $< --conf 0.01 $(CORES) -o $@

$(WORK)/found/doubtful-%.geojsonl: $(WORK)/found/all-%.geojsonl
	uavcv filter $< --min-score 0.25 -o $@

$(WORK)/found/detector-%.geojsonl: $(WORK)/found/all-%.geojsonl
	uavcv filter $< --min-score 0.45 -o $@

$(WORK)/found/large-%.geojsonl: $(WORK)/found/all-%.geojsonl
	uavcv filter $< --preset yolo-c3 -o $@

$(WORK)/found/fusion-%.geojsonl: $(WORK)/found/doubtful-%.geojsonl $(WORK)/found/table-%.geojsonl
	uavcv fuse $< --landcover $(word 2,$^) $(CORES) -o $@

# Their scores, by pixel and by object

TAGS = --tag method=$(firstword $(subst -, ,$(@F))) --tag fold=$(FOLD)
FOLD = $(lastword $(subst -, ,$*))
EVAL = uavcv eval $< --truth $(WORK)/folds/fold-$(FOLD) --split val $(TAGS) -o $@ >/dev/null

$(WORK)/scores/outlines-%.json: $(WORK)/found/all-%.geojsonl
	$(EVAL) --task masks --plots $(WORK)/plots/outlines-$*/

$(WORK)/scores/objects/%.json: $(WORK)/found/%.geojsonl
	$(EVAL) --task masks --conf 0

$(WORK)/scores/%.json: $(WORK)/found/%.geojsonl
	$(EVAL) --task pixels --conf 0 $(CORES) --plots $(WORK)/plots/$*/

# The tables

$(WORK)/table-3.txt: $(SPLITS)
	uavcv stats $(WORK)/folds/fold-1 >$@

$(WORK)/table-4.txt: $(WORK)/models/1.lct
	uavcv lct info $< -o $(WORK)/palette.png >$@

$(WORK)/table-5.md: $(call scores,paper table)
	$(COMPARE) --rows method,class --metric accuracy,precision,recall,f1

$(WORK)/table-6.md: $(call scores,objects/detector)
	$(COMPARE) --rows class --metric accuracy,precision,recall,f1

$(WORK)/table-7.md: $(call scores,$(addprefix objects/,doubtful detector large))
	$(COMPARE) --rows method --metric precision,recall,accuracy

$(WORK)/outlines.md: $(call scores,outlines)
	$(COMPARE) --rows class

$(WORK)/summary.md: $(call scores,paper table doubtful detector large fusion)
	$(COMPARE) --rows method --cols class
