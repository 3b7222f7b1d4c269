"""The `native` method: fused weight-only products that a framework brings along."""
