# From a directory of a flight's photos to counts per plot, a report and a revisit mission.
#
#   make DATA=flight PLOTS=plots.geojson MODEL=fruit.onnx HEIGHT=15
#
# It writes work/counts.csv, work/counts.png, work/report.html and, given HEIGHT, work/revisit.plan.
# By default it counts the trees of the Brighton flight, in cells of 20 m.
DATA ?= ../../../shared/data/flight-brighton-dji/images
WORK ?= work
PLOTS ?=
GRID ?= 20
MODEL ?=
# More options for locate, such as --dem dsm.tif; and for assess, such as --model fruit-loss.
LOCATE ?=
ASSESS ?=
# The revisit's height, which must clear all obstacles; and the maximum score of the objects to revisit.
HEIGHT ?=
DOUBT ?= 0.4

.PHONY: all clean

all: $(addprefix $(WORK)/,counts.csv report.html $(if $(HEIGHT),revisit.plan))

include $(dir $(lastword $(MAKEFILE_LIST)))../common.mk

SHELL := bash
.SHELLFLAGS := -o pipefail -c
ZONES := $(if $(PLOTS),--zones "$(PLOTS)",--grid $(GRID)) $(ASSESS)

clean:
	rm -f $(addprefix $(WORK)/,*.geojsonl counts.* report.html revisit*.plan)

$(WORK)/found.geojsonl: $(call remember,flight,$(call content,$(DATA)); $(call content,$(MODEL)))
	uavcv detect "$(DATA)" $(if $(MODEL),-m "$(MODEL)") -o $@

$(WORK)/once.geojsonl: $(WORK)/found.geojsonl $(call remember,locating,echo $(LOCATE))
	uavcv locate $< $(LOCATE) | uavcv dedupe -o $@

$(WORK)/counts.geojson $(WORK)/counts.csv: $(WORK)/once.geojsonl \
		$(call remember,zones,echo $(ZONES); $(call content,$(PLOTS)))
	uavcv assess $< $(ZONES) $(if $(filter %.csv,$@),--heatmap $(WORK)/counts.png) -o $@

$(WORK)/report.html: $(WORK)/once.geojsonl $(WORK)/counts.geojson
	uavcv report $< --zones $(word 2,$^) -o $@

$(WORK)/revisit.plan: $(WORK)/once.geojsonl $(call remember,revisit,echo $(HEIGHT) $(DOUBT))
	uavcv plan revisit $< --max-score $(DOUBT) --height $(HEIGHT) -o $@
