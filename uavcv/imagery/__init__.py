"""One Image interface for photos and rasters: windows, masks, georeferencing and cameras."""
