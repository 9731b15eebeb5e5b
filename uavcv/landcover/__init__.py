"""Land cover from color lookup tables, and its fusion with a detector (the YOLO-C3 paper)."""
