"""PaddlePaddle's FastDeploy: the Triton server of 1.x, and the OpenAI-style server of 2.x."""

from dataclasses import dataclass

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.engines.fastdeploy.options import FastDeployOptions


@dataclass(kw_only=True)
class FastDeploy(FastDeployOptions):
    """FastDeploy's LLM server. With ``version=1``, ``model`` is a folder with an exported static graph.

    :param version: 1 is the server on Triton, and 2 the one with OpenAI's routes.
    :param max_seq_len: The context length.
    :param batch_size: The most requests that it works on at once.
    :param metrics_url: Where a remote server has its metrics, which are on a port of their own.
    :param max_dec_len: The longest answer. Version 1.
    :param block_bs: The size of the KV cache, in requests of the greatest length. Version 1.
    :param max_cached_tasks: The most requests that may wait. Version 1.
    :param dtype: The type that the model was exported with. Version 1.
    :param cache_int8: Whether the model was exported with an 8-bit KV cache. Version 1.
    :param model_repository: Triton's model repository. By default the one in the makers' image. Version 1.
    :param quantization: The quantisation method, such as ``wint8``. Version 2.
    """

    def resolve(self) -> Engine:
        """Pick the server of this ``version``. The two share nothing but these options."""
        from airflow_llm_provider.engines.fastdeploy.api_server import FastDeploy2
        from airflow_llm_provider.engines.fastdeploy.triton import FastDeploy1

        server: type[FastDeployOptions] = FastDeploy1 if self.version == 1 else FastDeploy2
        if isinstance(self, server):
            return self
        if type(self) is not FastDeploy:  # A user's subclass keeps its own methods.
            server = type(type(self).__name__, (type(self), server), {})
        return server(**vars(self))
