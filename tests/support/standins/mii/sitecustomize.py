"""Lets DeepSpeed-MII run on a CPU, on loopback. All is real but the model, which repeats the prompt's first words."""

import sys


def install():
    import grpc._server
    import torch
    import zmq

    add_port, bind = grpc._server._Server.add_insecure_port, zmq.Socket.bind
    grpc._server._Server.add_insecure_port = lambda self, address: add_port(self, address.replace("[::]", "127.0.0.1"))
    zmq.Socket.bind = lambda self, address: bind(self, address.replace("*", "127.0.0.1"))
    torch.cuda.synchronize = lambda *_: None

    import mii.api
    from mii.batching.ragged_batching import RaggedBatchBase
    from transformers import AutoConfig

    class Parrot:
        free_blocks = (1000,)

        def __init__(self, config):
            self._config = config.inference_engine_config
            self.vocabulary = AutoConfig.from_pretrained(config.model_name_or_path).vocab_size
            self.seen, self.said = {}, {}

        def query(self, uid, tokens, blocks):
            return tokens, 1

        def get_remaining_block_capacity(self, uid):
            return 64

        def flush(self, uid):
            self.seen.pop(uid, None)
            self.said.pop(uid, None)

        def put(self, uids, tokens, do_checks):
            logits = torch.zeros(len(uids), self.vocabulary)
            for row, (uid, new) in enumerate(zip(uids, tokens, strict=True)):
                self.seen.setdefault(uid, []).extend(new.tolist())
                self.said[uid] = self.said.get(uid, -1) + 1
                logits[row, self.seen[uid][self.said[uid]]] = 50
            return logits

    # The CPU accelerator gives the rank as a string.
    RaggedBatchBase.local_rank = 0
    mii.api.load_model = Parrot


if sys.orig_argv[1:3] == ["-m", "mii.launch.multi_gpu_server"]:
    install()
