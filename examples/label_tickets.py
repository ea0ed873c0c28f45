"""Gives each support ticket a label and its probability."""

import csv
from pathlib import Path

from paddle_infer import Engine

with Path(__file__).with_name("tickets.csv").open(encoding="utf-8", newline="") as file:
    tickets = list(csv.DictReader(file))

prompts = [f"{ticket['subject']}: {ticket['body']} This is a problem with the" for ticket in tickets]
with Engine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    results = engine.classify(prompts, ["payment", "delivery", "software"])

for ticket, result in zip(tickets, results, strict=True):
    print(f"{result.label:8} {result.probabilities[result.label]:4.0%}  {ticket['subject']}")
