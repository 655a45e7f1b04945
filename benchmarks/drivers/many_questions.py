"""Fifty questions about one document, all asked at once."""

import asyncio


async def steps(row, llm):
    answers = await asyncio.gather(*(llm(f"{row['prompt']} Question {number}? [5]") for number in range(50)))
    return " ".join(answer.text for answer in answers)
