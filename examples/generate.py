"""Continues a batch of prompts, then streams the answer to a question."""

from paddle_infer import Engine

with Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    prompts = ["The capital of France is", "Water boils at"]
    for prompt, result in zip(prompts, engine.generate(prompts, max_new_tokens=16, stop="."), strict=True):
        print(prompt + result.text)

    question = engine.chat_prompt([{"role": "user", "content": "What is the capital of Japan?"}])
    for chunk in engine.stream(question, max_new_tokens=32):
        print(chunk, end="", flush=True)
    print()
