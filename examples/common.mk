# For the papers' Makefiles, which set WORK first.

.SECONDARY:
.DELETE_ON_ERROR:

# When make runs jobs in parallel, each uses one core.
CORES = $(if $(findstring -j,$(MAKEFLAGS)),-j 1)

# $(call remember,NAME,COMMAND) is a file that changes only when that command's output does.
remember = $(shell mkdir -p $(WORK); now=$$({ $(2); } | cksum); \
	[ "$$now" = "$$(cat $(WORK)/.$(1) 2>/dev/null)" ] || echo "$$now" >$(WORK)/.$(1))$(WORK)/.$(1)

# A command whose output changes with the content of a file or directory, if it exists.
content = find -L "$(1)" -type f -exec cksum {} + 2>/dev/null | sort
