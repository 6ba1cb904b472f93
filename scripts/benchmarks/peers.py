"""The standard workload's node, searched by its_hub and by TreeQuest on a vLLM server.

Both get the same glue: Loomwork's sampling settings and judge prompts, all searches at once, and
one request for each batch of steps or of questions. Neither keeps a journal, and neither needs
the log-probabilities of generated tokens, which Loomwork asks for.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import Any

import aiohttp
import treequest
from its_hub import OpenAICompatibleLanguageModel, StepGeneration
from its_hub.api import AbstractProcessRewardModel, ChatMessage
from its_hub.core.algorithms.beam_search import BeamSearch

import loomwork
from loomwork.orchestrator.settings.models import DEFAULT_TOP_K


class Server:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, job: loomwork.Job, logprobs: bool
    ) -> None:
        self.job = job
        self.num_nodes = 0
        self._session = session
        self.url = url
        self.its_hubs_client: OpenAICompatibleLanguageModel | None = None
        self._logprobs = logprobs
        self._answer_ids: dict[str, list[int]] = {}

    async def learn_answers(self) -> None:
        for word in ("yes", "no"):
            cases = (word, word.title(), word.upper())
            spellings = [lead + case for case in cases for lead in ("", " ")]
            encodings = [(await self._post("/tokenize", prompt=s))["tokens"] for s in spellings]
            self._answer_ids[word] = [ids[0] for ids in encodings if len(ids) == 1]

    async def generate(self, prefixes: list[str], n: int = 1) -> list[str]:
        settings = self.job.generator
        reply = await self._post(
            "/v1/completions",
            prompt=prefixes,
            n=n,
            max_tokens=settings.step_tokens,
            min_tokens=settings.step_tokens,
            temperature=settings.temperature,
            top_k=DEFAULT_TOP_K if settings.top_k is None else settings.top_k,
            logprobs=0 if self._logprobs else None,
        )
        return [choice["text"] for choice in reply["choices"]]

    async def score(self, prompt: str, responses: list[str]) -> list[float]:
        """The probability that goes with the mean log-odds of yes."""
        [scorer] = self.job.scorer
        reply = await self._post(
            "/v1/completions",
            prompt=[
                scorer.template.format(prompt=prompt, response=response, question=question)
                for response in responses
                for question in scorer.questions
            ],
            max_tokens=1,
            temperature=0,
            logprobs=0,
            logprob_token_ids=self._answer_ids["yes"] + self._answer_ids["no"],
            return_tokens_as_token_ids=True,
        )
        self.num_nodes += len(responses)
        odds = [self._log_odds(each["logprobs"]["top_logprobs"][0]) for each in reply["choices"]]
        n = len(scorer.questions)
        return [1 / (1 + math.exp(-fmean(odds[i : i + n]))) for i in range(0, len(odds), n)]

    def _log_odds(self, logprobs: dict[str, float]) -> float:
        yes, no = (
            sum(math.exp(logprobs[f"token_id:{i}"]) for i in self._answer_ids[word])
            for word in ("yes", "no")
        )
        return math.log(yes / no)

    async def _post(self, path: str, **body: Any) -> Any:
        body["model"] = self.job.generator.model
        async with self._session.post(self.url + path, json=body) as response:
            response.raise_for_status()
            return await response.json()


async def search_with_its_hub(server: Server, prompt: str, own_client: Any = None) -> None:
    """Beam search of width 4: 4, 16 and 16 nodes. Its own client asks for each step by itself."""

    class Writer:
        async def agenerate(self, chats: list[list[ChatMessage]], **_: Any) -> list[dict[str, str]]:
            texts = await server.generate(["".join(m.content for m in chat) for chat in chats])
            return [{"role": "assistant", "content": text} for text in texts]

    class Judge(AbstractProcessRewardModel):
        def score(self, prompt_or_messages: Any, steps: list[str]) -> list[float]:
            return asyncio.run(self.ascore(prompt_or_messages, steps))

        async def ascore(self, prompt_or_messages: Any, steps: list[str]) -> list[float]:
            return await server.score(prompt, steps)

    steps = StepGeneration(max_steps=2, tokens_per_step=server.job.generator.step_tokens)
    await BeamSearch(steps, Judge(), beam_width=4).ainfer(own_client or Writer(), prompt, budget=16)


async def search_with_its_hubs_client(server: Server, prompt: str) -> None:
    if server.its_hubs_client is None:
        server.its_hubs_client = OpenAICompatibleLanguageModel(
            f"{server.url}/v1", "none", server.job.generator.model
        )
    await search_with_its_hub(server, prompt, server.its_hubs_client)


async def search_with_treequest(server: Server, prompt: str) -> None:
    """AB-MCTS-A, in batches as large as Weave's expansions."""
    search = server.job.search
    algorithm = treequest.ABMCTSA()
    tree = algorithm.init_tree()
    for _ in range(search.budget // search.n_expand):
        tree, trials = algorithm.ask_batch(tree, search.n_expand, ["step"])
        parents = [trial.parent_state or "" for trial in trials]
        steps = await server.generate([prompt + parent for parent in parents])
        texts = [parent + step for parent, step in zip(parents, steps, strict=True)]
        for trial, text, score in zip(
            trials, texts, await server.score(prompt, texts), strict=True
        ):
            tree = algorithm.tell(tree, trial.trial_id, (text, score))


async def search_greedily(server: Server, prompt: str) -> None:
    """A plain loop that keeps the best child of each expansion."""
    search, text = server.job.search, ""
    for _ in range(search.budget // search.n_expand):
        texts = [text + step for step in await server.generate([prompt + text], search.n_expand)]
        _, text = max(zip(await server.score(prompt, texts), texts, strict=True))


async def sample_once(server: Server, prompt: str) -> None:
    """No search at all: one bare request."""
    await server.generate([prompt])
    server.num_nodes += 1


def run_peer(
    search: Callable[[Server, str], Awaitable[None]],
    url: str,
    job: loomwork.Job,
    prompts: list[str],
    logprobs: bool = False,
) -> int:
    """Returns the number of nodes scored."""

    async def main() -> int:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        async with aiohttp.ClientSession(connector=connector) as session:
            server = Server(session, url, job, logprobs)
            if job.scorer:
                await server.learn_answers()
            await asyncio.gather(*(search(server, prompt) for prompt in prompts))
            if server.its_hubs_client:
                await server.its_hubs_client.close()
            return server.num_nodes

    return asyncio.run(main())
