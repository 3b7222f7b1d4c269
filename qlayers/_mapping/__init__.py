"""MoT and MoE on a framework's tensors, for any engine.

Layers call `mot.mot_linear`, `routing.route` and `moe.moe_experts`, and pass `product.Weights`.
None of them waits for the device, records a gradient, or launches anything before its checks pass.
"""
