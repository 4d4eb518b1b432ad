"""Replay a model on calibration samples, and gather the statistics that the later stages share."""

from secateur.calibration.batches import Calibration, RecordedBatch
from secateur.calibration.config import DEFAULTS, EngineConfig
from secateur.calibration.curvature import Curvature, collect_curvature
from secateur.calibration.kronecker import KroneckerFactors
from secateur.calibration.statistics import InputStats, Statistics, collect_statistics
