"""CoreDiff (Gao et al., IEEE TMI 2024), written from the paper."""
