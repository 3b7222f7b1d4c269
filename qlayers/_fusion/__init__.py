"""`fuse`: joining linears, and handing them gates, norms and residuals, as far as a trial proves it right."""
