"""What the GPU benchmarks measure."""

from qlayers.cli.bench import LLAMA_SHAPES

SCHEMES = "wint4", "wint8", "mxfp4", "block_wise_fp8", "wfp8afp8"
# For each weight, with its share of the scales where they come to 1% or more. Other schemes have 8.
WEIGHT_BITS = {None: 16, "wint4": 4.125, "mxfp4": 4.25, "nvfp4": 4.5, "mxfp6": 6.25, "mxfp8": 8.25}

# (N, K) of each projection.
LLAMA = dict(zip(("qkv", "o", "gate_up", "down"), LLAMA_SHAPES, strict=True))
TABLE_MODELS = {"Llama-3-8B": LLAMA}
TABLE_TOKENS = 1, 16, 64, 256, 1024, 4096

CLIFF_MODELS = {
    "Qwen2.5-7B": {"qkv": (4608, 3584), "o": (3584, 3584), "gate_up": (37888, 3584), "down": (3584, 18944)},
    "Llama-3-70B, TP=4": {
        "qkv": (2560, 8192),
        "o": (8192, 2048),
        "gate_up": (14336, 8192),
        "down": (8192, 7168),
    },
    # Attention's two largest, and the shared expert.
    "DeepSeek-V3": {"q_b": (24576, 1536), "o": (7168, 16384), "gate_up": (4096, 7168), "down": (7168, 2048)},
}
CLIFF_TOKENS = 2, 8, 17, 32, 100, 128, 512, 1000

# So small that the GPU keeps up with the host.
HOST_SHAPE, HOST_TOKENS = (1024, 1024), (4, 256)
STARTUP_SHAPE, STARTUP_TOKENS = LLAMA["o"], 16
QUANTIZER_SHAPE, FP8_GEMM_SHAPE = (16384, 8192), (14336, 4096)

# The rest of Llama-3-8B, and the tokens that a decoding step attends to.
BLOCKS, HEADS, KV_HEADS, VOCABULARY, CONTEXT = 32, 32, 8, 128256, 1024
BATCHES = 1, 16

# BAGEL's qkv projection, at (tokens, of them text).
MOT_SHAPE = 4608, 3584
MOT_TOKENS = (1026, 2), (4098, 2), (4608, 512)
MOT_SCHEMES = None, "wfp8afp8"

# Qwen3-30B-A3B's experts.
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
MOE_TOKENS = 1, 16, 256, 4096
MOE_SCHEMES = "wint4", "block_wise_fp8"
