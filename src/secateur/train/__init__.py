"""Fine-tune: the one loop for training on labels, sparsity training and distillation."""

from secateur.train.checkpoints import Checkpoints
from secateur.train.history import History
from secateur.train.loop import fit
from secateur.train.settings import Training
from secateur.train.teacher import Teacher
