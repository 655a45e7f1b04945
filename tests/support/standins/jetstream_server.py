"""The real JetStream server on its own JAX mock engine, on loopback. Run with -O: one of its assertions races."""

import logging
import os
import sys
import types

import jax


class SmallMatrices:
    """``jax.numpy``, but the mock's huge product, which is only there to take time, is of single numbers."""

    def __getattr__(self, name):
        return getattr(jax.numpy, name)

    def ones(self, shape, *args, **kwargs):
        return jax.numpy.ones((1, 1) if shape == (4096, 4096) else shape, *args, **kwargs)


def main():
    # It imports seqio, and so TensorFlow, for two base classes.
    vocabularies = sys.modules["seqio.vocabularies"] = types.ModuleType("seqio.vocabularies")
    vocabularies.Vocabulary = vocabularies.SentencePieceVocabulary = type("Vocabulary", (), {})
    sys.modules["seqio"] = types.ModuleType("seqio")
    jax.tree_map = jax.tree_util.tree_map

    from jetstream.core import config_lib, server_lib
    from jetstream.engine import mock_engine

    mock_engine.jnp = SmallMatrices()
    logging.getLogger().setLevel(logging.WARNING)
    server_lib._HOST = os.environ["JETSTREAM_HOST"]
    port = int(os.environ["JETSTREAM_PORT"])
    server_lib.run(port=port, config=config_lib.InterleavedCPUTestServer, devices=[None]).wait_for_termination()


main()
