"""`python agent.py CLIENT ADDRESS QUESTION` takes a framework through a turn."""

import asyncio
import sys

client, address, question = sys.argv[1:]
OPENAI = {"base_url": f"{address}/v1", "api_key": "key"}


def weather(city: str) -> str:
    """Tell the weather in a city."""
    return f"RAIN-IN-{city}"


async def agents_sdk():
    import agents
    import openai

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(**OPENAI), use_for_tracing=False)
    agents.set_default_openai_api("chat_completions" if "chat" in client else "responses")
    agent = agents.Agent(
        "A", model="tiny", instructions="Help.", tools=[agents.function_tool(weather)]
    )
    if "streamed" not in client:
        return (await agents.Runner.run(agent, question)).final_output
    run = agents.Runner.run_streamed(agent, question)
    async for _ in run.stream_events():
        pass
    return run.final_output


def langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    own = {"model": "tiny", "streaming": "streamed" in client}
    model = ChatOpenAI(use_responses_api="responses" in client, **own, **OPENAI)
    if "messages" in client:
        model = ChatAnthropic(base_url=address, api_key="key", **own)
    try:
        return create_agent(model, [weather]).invoke({"messages": [question]})["messages"][-1].text
    except ContextOverflowError:
        return "It knew the overflow."


def anthropics_runner():
    import anthropic

    messages = anthropic.Anthropic(base_url=address, api_key="key").beta.messages
    asked, tools = [{"role": "user", "content": question}], [anthropic.beta_tool(weather)]
    runner = messages.tool_runner(model="tiny", max_tokens=500, tools=tools, messages=asked)
    return runner.until_done().content[-1].text


def rerank():
    import cohere

    kind = cohere.ClientV2 if "v2" in client else cohere.Client
    reply = kind("key", base_url=address).rerank(
        model="ranker", query=question, documents=["a", "b"], top_n=1
    )
    return [0 < result.relevance_score < 1 for result in reply.results]


ways = {"agents": lambda: asyncio.run(agents_sdk()), "langchain": langchain}
print((ways | {"anthropic": anthropics_runner, "cohere": rerank})[client.split()[0]]())
