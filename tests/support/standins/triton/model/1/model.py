"""Stands in for FastDeploy inside a real Triton: its settings, queue, gauges and JSON. It repeats the prompt.

Token ids are code points, as in the tests' own tokenizer.
"""

import json
import os
import queue
import threading
import time
from pathlib import Path

import numpy
import triton_python_backend_utils as triton

GAUGES = ("batch_size", "max_batch_size", "block_num", "max_block_num")


def send(sender, content, last):
    tensor = triton.Tensor("OUT", numpy.array([json.dumps(content)], dtype=object))
    sender.send(triton.InferenceResponse([tensor]), flags=int(last))


class TritonPythonModel:
    def initialize(self, args):
        Path("log/fastdeploy_init.info").write_text(os.environ["MODEL_DIR"])
        assert int(os.environ["PUSH_MODE_HTTP_PORT"]) > 0, "Without it, FastDeploy makes no queue."
        self.slots, self.waiting, self.running = int(os.environ["BATCH_SIZE"]), queue.Queue(), set()
        self.family = triton.MetricFamily("inference_server_metrics", "Status", triton.MetricFamily.GAUGE)
        self.gauges = [self.family.Metric(labels={name: name}) for name in GAUGES]
        for _ in range(self.slots):
            threading.Thread(target=self.work, daemon=True).start()

    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        (task,) = json.loads(triton.get_input_tensor_by_name(request, "IN").as_numpy()[0])
        if complaint := self.complaint(task):
            send(sender, {"req_id": task["req_id"], "error_msg": complaint, "error_code": 200}, last=True)
        else:
            self.waiting.put((task, sender))

    def complaint(self, task):
        if (cached := self.waiting.qsize()) >= (limit := int(os.environ["MAX_CACHED_TASK_NUM"])):
            return f"cached task num ({cached}) exceeds the limit ({limit})"
        if not 0 <= task["topp"] <= 1:
            return ["The `topp` must be in [0, 1]"]
        if task.get("enable_text_truncate", 1):
            del task["input_ids"][int(os.environ["MAX_SEQ_LEN"]) - task["max_dec_len"] :]
        if len(task["input_ids"]) + 1 >= int(os.environ["MAX_SEQ_LEN"]):
            return f"Input text is too long, input_ids_len ({len(task['input_ids'])})"
        return None

    def work(self):
        while True:
            task, sender = self.waiting.get()
            self.running.add(task["req_id"])
            self.report()
            text = "".join(chr(token) for token in task["input_ids"] if token >= 10)[: task["max_dec_len"]]
            for index, letter in enumerate(text, 1):
                time.sleep(0.002)
                last = index == len(text)
                chunk = {"req_id": task["req_id"], "is_end": int(last), "send_idx": index - 1, "token": letter}
                send(sender, [chunk | ({"tokens_all": text, "tokens_all_num": index} if last else {})], last)
            self.running.discard(task["req_id"])
            self.report()

    def report(self):
        busy = len(self.running)
        for gauge, value in zip(self.gauges, (busy, self.slots, 100 - 10 * busy, 100), strict=True):
            gauge.set(value)
