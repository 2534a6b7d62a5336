"""Which operands and calls each kind of GPU case has."""

from anygemm.bench.cases import (
    Case,
    ElementCase,
    GatedCase,
    LayerCase,
    OrdinaryCase,
    QuantizeCase,
    ScaledCase,
    SearchCase,
)
from anygemm.bench.element_operands import ElementWork
from anygemm.bench.gated_operands import GatedWork
from anygemm.bench.layers import LayerWork
from anygemm.bench.model_cases import TransformersCase
from anygemm.bench.models import ModelWork
from anygemm.bench.ordinary_operands import OrdinaryWork
from anygemm.bench.scaled_operands import QuantizeWork, ScaledOperands
from anygemm.bench.search_cases import VectorSearchCase
from anygemm.bench.search_operands import SearchWork
from anygemm.bench.torch_operands import TorchOperands, Work
from anygemm.bench.training_cases import FakeQuantizeCase, TrainingCase
from anygemm.bench.training_operands import FakeQuantizeWork, TrainingWork
from anygemm.bench.vector_search import VectorSearchWork


def work_of(case: Case, device: str) -> Work:
    """Generate the data of a case on a device."""
    if isinstance(case, ScaledCase):
        return ScaledOperands(case, device)
    if isinstance(case, OrdinaryCase):
        return OrdinaryWork(case, device)
    if isinstance(case, GatedCase):
        return GatedWork(case, device)
    if isinstance(case, QuantizeCase):
        return QuantizeWork(case, device)
    if isinstance(case, TransformersCase):
        return ModelWork(case, device)
    if isinstance(case, VectorSearchCase):
        return VectorSearchWork(case, device)
    if isinstance(case, SearchCase):
        return SearchWork(case, device)
    if isinstance(case, ElementCase):
        return ElementWork(case, device)
    if isinstance(case, LayerCase):
        return LayerWork(case, device)
    if isinstance(case, TrainingCase):
        return TrainingWork(case, device)
    if isinstance(case, FakeQuantizeCase):
        return FakeQuantizeWork(case, device)
    return TorchOperands(case, device)
