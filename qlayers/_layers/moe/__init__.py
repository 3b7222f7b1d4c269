"""`FusedMoE`: which experts a rank holds, how they are loaded, and what a call does."""
