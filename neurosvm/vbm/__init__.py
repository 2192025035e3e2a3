"""The voxel-wise general linear model (GLM) and its resampling inference.

A `formula`, or the target of a `design.Design`, becomes a `glm_design.GlmDesign`: a `model_matrix` with `hypotheses`.
`design_specification` turns each hypothesis into a `specification.GlmSpecification`. `glm` fits one of independent
units, whose maps `permuted_residuals` computes; `sandwich` one of repeated measures; and `inference` corrects them all
together.
"""
