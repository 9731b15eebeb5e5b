"""The public functions. Each validates its arguments and calls the same code as its command."""

from uavcv.api.analysis import assess_detections as assess_detections
from uavcv.api.analysis import compare_surveys as compare_surveys
from uavcv.api.analysis import find_gaps as find_gaps
from uavcv.api.analysis import measure_detections as measure_detections
from uavcv.api.analysis import save_vegetation_index as save_vegetation_index
from uavcv.api.geolocation import deduplicate_detections as deduplicate_detections
from uavcv.api.geolocation import geolocate_detections as geolocate_detections
from uavcv.api.geolocation import save_mosaic as save_mosaic
from uavcv.api.inference import load_detector as load_detector
from uavcv.api.inference import segment_detections as segment_detections
from uavcv.api.inference import track_detections as track_detections
from uavcv.api.reporting import draw_detections as draw_detections
from uavcv.api.reporting import evaluate_predictions as evaluate_predictions
from uavcv.api.reporting import save_report as save_report
from uavcv.api.storage import load_dataset as load_dataset
from uavcv.api.storage import open_image as open_image
from uavcv.api.storage import save_dataset as save_dataset
from uavcv.api.storage import save_detections as save_detections
from uavcv.core.detections import Detections as Detections
from uavcv.detect.detector import Detector as Detector
from uavcv.imagery.image import Image as Image
from uavcv.labels.dataset import Dataset as Dataset
from uavcv.labels.dataset import Sample as Sample
from uavcv.metrics.error_review import list_errors as list_errors
from uavcv.metrics.groups import Evaluation as Evaluation
