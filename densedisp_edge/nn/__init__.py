"""The stereo network in torch, and message passing as a layer for any network."""

from densedisp_edge.nn.message_passing import MessagePassing

__all__ = ["MessagePassing"]
