"""Write a few drafts, then keep rewriting the best one from a random step."""

from loomwork import Context, Node


async def rewrite(context: Context) -> list[Node]:
    settings = context.settings
    drafts = [await write(context, context.root) for _ in range(settings.options.get("drafts", 1))]
    while True:
        drafts.sort(key=lambda draft: -draft.value)
        _, *forks = drafts[0].lineage()
        draw = context.uniform(drafts[0], f"rewrite {len(drafts)}")
        fork = forks[int(draw * len(forks))]
        if context.num_spent + context.steps_left(fork) > settings.budget:
            return drafts[: settings.results]
        drafts.append(await write(context, fork))


async def write(context: Context, node: Node) -> Node:
    """Go on to the end in steps, so that a rewrite can start at any, and score only the last."""
    while not node.has_ended:
        [node] = await context.generate(node)
    await context.score([node])
    return node
