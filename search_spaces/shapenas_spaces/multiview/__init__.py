"""The multi-view space of Auto-MVCNN (Li, Wang and Li, 2020), built on the cells of DARTS."""
