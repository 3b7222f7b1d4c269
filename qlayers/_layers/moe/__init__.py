"""`FusedMoE`: a layer holds two `Projection`s, each of which loads into a `Stack` of experts."""
