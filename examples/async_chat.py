"""Answers questions from several asyncio tasks, which share one batch."""

import asyncio

from paddle_infer import Engine


async def answer(engine: Engine, question: str) -> str:
    prompt = engine.chat_prompt([{"role": "user", "content": question}])
    [result] = await engine.agenerate(prompt, max_new_tokens=32)
    return result.text


async def main(engine: Engine) -> None:
    questions = [f"What is the capital of {country}?" for country in ("France", "Italy", "Japan")]
    for text in await asyncio.gather(*(answer(engine, question) for question in questions)):
        print(text)


with Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    asyncio.run(main(engine))
