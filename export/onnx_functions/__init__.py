"""The bodies of the custom operators' model-local functions, in standard ONNX operators.

Each `build_*` function takes a builder, the genotype and the inputs of the operator's schema, and returns the outputs.
It mirrors the torch module of the same operator in `nn/`. A body reads only the attribute `labels` from the calling
node; it is specialized for the genotype's values of the other attributes.
"""
