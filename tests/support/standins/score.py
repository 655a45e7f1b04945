"""A scoring script with the bodies of Azure ML's model catalogue, and one of its own. It repeats the prompt."""

import json


def init():
    pass


def run(raw):
    body = json.loads(raw)
    if "question" in body:
        return {"result": [{"answer": body["question"][: body["limit"]]}]}
    (prompt, *others), parameters = body["input_data"]["input_string"], body["input_data"]["parameters"]
    if isinstance(prompt, dict):
        return {"output": (prompt, *others)[-1]["content"]}
    if prompt == "uncaught":
        raise RuntimeError("The script itself failed.")
    if prompt == "unsafe":
        return {}
    if len(prompt) > 1000:
        return json.dumps({"error": "Error in processing request", "exception": "The prompt is too long."})
    return [{"0": prompt if not parameters.get("return_full_text", True) else prompt * 2}]
