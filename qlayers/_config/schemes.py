"""The built-in schemes, as data."""

from dataclasses import dataclass

from shared_kernels.formats import E2M1, E2M3, E3M2, E4M3, E8M0, INT4, INT8, WHOLE, Format, ScaleRounding

ELEMENTS = {"int8": INT8, "int4": INT4, "e4m3": E4M3, "e3m2": E3M2, "e2m3": E2M3, "e2m1": E2M1}

ACTIVATIONS = {
    "fp8_per_tensor": Format(E4M3, (WHOLE, WHOLE), "float32"),
    "fp8_per_token": Format(E4M3, (1, WHOLE), "float32"),
    "fp8_per_group": Format(E4M3, (1, 128), "float32"),
    "int8_per_token": Format(INT8, (1, WHOLE), "float32"),
    "mxfp8": Format(E4M3, (1, 32), E8M0, scale_rounding="up"),
    "mxfp6": Format(E3M2, (1, 32), E8M0, scale_rounding="even"),
    "mxfp4": Format(E2M1, (1, 32), E8M0, scale_rounding="even"),
    "nvfp4": Format(E2M1, (1, 16), E4M3.name, outer_scale=True),
}
STATIC_ACTIVATIONS = "fp8_per_tensor", "nvfp4"  # Their one scale for a tensor can be fixed beforehand.
ACTIVATION_ALIASES = {"fp8": "fp8_per_token", "int8": "int8_per_token"}


@dataclass(frozen=True)
class Scheme:
    """Where there is a choice, the first is the default."""

    elements: tuple[str, ...]
    group_sizes: tuple[int, ...] = (WHOLE,)
    block_rows: int = 1
    scale_dtype: str | None = "float32"  # None stands for the float weight's own.
    roundings: tuple[ScaleRounding | None, ...] = (None,)  # Any but None makes scales powers of two.
    outer_scale: bool = False
    activations: str | None = None

    @property
    def is_affine(self) -> bool:
        """Integer codes under scales of any float dtype, which may have zero points and act-order."""
        return self.scale_dtype is None

    @property
    def is_mx(self) -> bool:
        """A microscaling format, whose scales are always powers of two."""
        return None not in self.roundings

    @property
    def scale_name(self) -> str:
        """Block FP8 checkpoints have always called their scales inverse, though they multiply."""
        return "weight_scale_inv" if self.block_rows > 1 else "weight_scale"


SCHEMES = {
    "wint8": Scheme(("int8",), (WHOLE, 32, 64, 128), scale_dtype=None),
    "wint4": Scheme(("int4",), (128, 32, 64, WHOLE), scale_dtype=None),
    "wfp8": Scheme(("e4m3",)),
    "tensor_wise_fp8": Scheme(("e4m3",), block_rows=WHOLE, activations="fp8_per_tensor"),
    "wfp8afp8": Scheme(("e4m3",), activations="fp8_per_token"),
    "block_wise_fp8": Scheme(
        ("e4m3",), (128,), 128, roundings=(None, "up", "floor", "even"), activations="fp8_per_group"
    ),
    "w8a8": Scheme(("int8",), activations="int8_per_token"),
    "mxfp8": Scheme(("e4m3",), (32,), roundings=("up", "floor", "even"), activations="mxfp8"),
    "mxfp6": Scheme(("e3m2", "e2m3"), (32,), roundings=("even", "floor", "up")),
    "mxfp4": Scheme(("e2m1",), (32,), roundings=("even", "floor", "up")),
    "nvfp4": Scheme(("e2m1",), (16,), scale_dtype=E4M3.name, outer_scale=True),
}
ALIASES = {"fp8": "wfp8afp8", "w8a8_mxfp8": "mxfp8"}
