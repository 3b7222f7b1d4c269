"""The strongest peers on Hopper. Build them with prepare.py, and run its `setup.sh` first.

Dense:  NAME(weight_NK, copies) -> [f(x_MK) -> y_MN], activation quantizing included.
MoE:    NAME(w13_ENK, w2_ENK) -> calls_for(ids, x, inner) -> two bare GEMMs.
MoT:    omni_mot(text_weight, image_weight, copies) -> [f(x, text_indices, image_indices) -> y].

All take bf16, and dense Marlin in `wint4` and `wint8` also fp16. The first call at each token count may
compile or tune, so it must be eager, and with no other thread at work.
"""
