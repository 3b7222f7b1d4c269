"""MoT and MoE products, routing and quantized activations, on any engine.

None of them waits for the device, records a gradient, or launches anything before its checks pass.
"""
