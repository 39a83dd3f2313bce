"""The starting point of a device: its identity, and every kernel that has a default."""

from typing import Any, Self, cast

from dfdx_py.kernels.composed import attention, basics, normalization, passes, products, softmax
from dfdx_py.kernels.traits import Device

_instances: dict[type, Device] = {}


class BaseDevice(Device):
    """Subclass this, and supply `name` and the kernels that are still abstract."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A device that replaces a product gets it used for wide results too."""
        super().__init_subclass__(**options)
        for plain, wide in (("matmul", "wide_matmul"), ("conv2d", "wide_conv2d")):
            nearest = next(vars(each) for each in cls.__mro__ if {plain, wide} & vars(each).keys())
            if wide not in nearest:
                setattr(cls, wide, getattr(products, wide))

    def __new__(cls) -> Self:
        return cast(Self, _instances.get(cls) or _instances.setdefault(cls, super().__new__(cls)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __repr__(self) -> str:
        return self.name

    map = basics.map_to_new
    mapper = basics.mapping
    update = basics.update_one_by_one
    run_passes = passes.one_by_one
    wide_matmul = products.wide_matmul
    wide_conv2d = products.wide_conv2d
    batch_norm = normalization.batch_norm
    batch_norm_grad = normalization.batch_norm_grad
    partition = softmax.partition
    softmax_grad = softmax.softmax_grad
    cross_entropy = softmax.cross_entropy
    cross_entropy_grad = softmax.cross_entropy_grad
    softmax = softmax.softmax
    attention_grad = attention.attention_grad
    attention = attention.attention
