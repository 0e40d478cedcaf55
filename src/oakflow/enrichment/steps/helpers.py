"""Type checks, transform composition and counters that several steps use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oakflow.common.validation import InvalidOptionError
from oakflow.enrichment.datatypes.fields import FieldType, get_item_type
from oakflow.enrichment.steps.base import Transform
from oakflow.offsets.counts import get_lookup_counter_group

if TYPE_CHECKING:
    from oakflow.enrichment.binding.scope import BindingScope
    from oakflow.enrichment.datatypes.arrays import BoolArray
    from oakflow.enrichment.model.event_batch import EventBatch


def require_field_type(scope: BindingScope, field: str, *allowed_types: FieldType) -> FieldType:
    """Return the type of `field`, or raise `InvalidOptionError` if it is not one of `allowed_types`."""
    field_type = scope.resolve_field(field)
    if field_type not in allowed_types:
        raise InvalidOptionError(f'"{field}" is a {field_type}. Declare it as a {" or ".join(allowed_types)}.')
    return field_type


def resolve_key_type(scope: BindingScope, field: str) -> FieldType:
    """Return the type of the key field `field`, or raise `InvalidOptionError` if it is not a scalar."""
    field_type = scope.resolve_field(field)
    if field_type == "json" or get_item_type(field_type):
        raise InvalidOptionError(f'"{field}" is a {field_type}. A key field must be a string, long, double or boolean.')
    return field_type


def chain_transforms(transforms: Sequence[Transform]) -> Transform:
    """Return a transform that applies `transforms` in order."""

    def apply_transforms(batch: EventBatch) -> EventBatch:
        for transform in transforms:
            batch = transform(batch)
        return batch

    return apply_transforms


def count_hits_and_misses(batch: EventBatch, lookup_name: str, is_miss: BoolArray) -> None:
    """Increment the hit and miss counters of `lookup_name`, which names a lookup or a step such as `url(page)`."""
    miss_count = int(is_miss.sum())
    batch.tracker.counts.merge(
        {get_lookup_counter_group(lookup_name): {"hit": len(is_miss) - miss_count, "miss": miss_count}}
    )
