"""Tokens a second from `hf-quant serve`, for one client and for several at once, through the `openai` client."""

import argparse
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
from measure import header, machine, row

TOPICS = ("rivers", "bread", "the moon", "chess", "volcanoes", "bicycles", "bees", "libraries")
NEW_TOKENS = 96


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")

    def ask(topic: str) -> tuple[str, int]:
        messages = [{"role": "user", "content": f"Write a long essay about {topic}."}]
        done = client.chat.completions.create(model=args.model, messages=messages, temperature=0, max_tokens=NEW_TOKENS)
        return done.choices[0].message.content, done.usage.completion_tokens

    server = subprocess.Popen(["hf-quant", "serve", args.model, "--port", str(port), *flags], stdout=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        ask("warming up")
        rates, answers = {1: 0.0, len(TOPICS): 0.0}, {}
        for clients in list(rates) * args.repeats:
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                answers[clients], counts = zip(*pool.map(ask, TOPICS), strict=True)
            rates[clients] = max(rates[clients], sum(counts) / (time.perf_counter() - start))
    finally:
        server.terminate()
        server.wait()
    print(machine(), args.model, *flags)
    header("clients", "tokens/s in all", "x one", "same answers")
    for clients, rate in rates.items():
        same = sum(ours == alone for ours, alone in zip(answers[clients], answers[1], strict=True))
        row(str(clients), rate, rate / rates[1], f"{same} of {len(TOPICS)}")


if __name__ == "__main__":
    main()
