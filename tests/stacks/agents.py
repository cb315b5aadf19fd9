"""One tiny agent on each stack that has no adapter, written as its own users would write it.

Each takes the scripted model's URL and one tool, `search(query: str) -> str`, and returns its answer.
Each imports its stack when it is called: together they take a long time to import.
"""

import asyncio
import json
from functools import partial

QUESTION = "Where is order 1001?"
KEY = "test"
GPT = "gpt-4o-mini"
CLAUDE = "claude-haiku-4-5"
GEMINI = "gemini-2.5-flash"
BEDROCK = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
AWS_KEYS = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
REGION = "us-east-1"
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def result_of(search, arguments):
    """For the loops that we write ourselves: the model is told of an error, as the frameworks tell it."""
    try:
        return search(**arguments)
    except Exception as error:
        return str(error)


def gemini_client(url):
    from google import genai

    return genai.Client(api_key=KEY, vertexai=False, http_options={"base_url": url})


def aws_session():
    import boto3

    return boto3.Session(**AWS_KEYS, region_name=REGION)


def google_genai(url, search):
    with gemini_client(url) as client:
        return client.models.generate_content(
            model=GEMINI, contents=QUESTION, config={"tools": [search]}
        ).text


def google_genai_async(url, search):
    async def ask():
        async with gemini_client(url).aio as client:
            return await client.models.generate_content(
                model=GEMINI, contents=QUESTION, config={"tools": [search]}
            )

    return asyncio.run(ask()).text


def litellm_request(provider, url):
    route = {
        "openai": {"model": f"openai/{GPT}", "api_base": f"{url}/v1", "api_key": KEY},
        "anthropic": {"model": f"anthropic/{CLAUDE}", "api_base": url, "api_key": KEY},
        "gemini": {"model": f"gemini/{GEMINI}", "api_base": f"{url}/v1beta", "api_key": KEY},
        "bedrock": {
            "model": f"bedrock/converse/{BEDROCK}",
            "api_base": url,
            "aws_bedrock_runtime_endpoint": url,
            "aws_region_name": REGION,
            **AWS_KEYS,
        },
    }[provider]
    tool = {
        "type": "function",
        "function": {"name": "search", "description": "Search.", "parameters": SCHEMA},
    }
    return {**route, "tools": [tool], "messages": [{"role": "user", "content": QUESTION}]}


def litellm_answer(request, reply, search):
    """The answer, or None after running the reply's tools and adding the turn to the request."""
    message = reply.choices[0].message
    if not message.tool_calls:
        return message.content or ""
    request["messages"].append(message.model_dump())
    for call in message.tool_calls:
        result = result_of(search, json.loads(call.function.arguments))
        request["messages"].append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def litellm_sync(provider, url, search):
    import litellm

    request, answer = litellm_request(provider, url), None
    while answer is None:
        answer = litellm_answer(request, litellm.completion(**request), search)
    return answer


def litellm_async(provider, url, search):
    import litellm

    async def ask():
        request, answer = litellm_request(provider, url), None
        while answer is None:
            answer = litellm_answer(request, await litellm.acompletion(**request), search)
        return answer

    return asyncio.run(ask())


def boto3_converse(url, search):
    client = aws_session().client("bedrock-runtime", endpoint_url=url)
    tools = {"tools": [{"toolSpec": {"name": "search", "inputSchema": {"json": SCHEMA}}}]}
    messages = [{"role": "user", "content": [{"text": QUESTION}]}]
    while True:
        reply = client.converse(modelId=BEDROCK, messages=messages, toolConfig=tools)
        message = reply["output"]["message"]
        if reply["stopReason"] != "tool_use":
            return message["content"][0]["text"]
        results = [
            {
                "toolResult": {
                    "toolUseId": use["toolUseId"],
                    "content": [{"text": result_of(search, use["input"])}],
                }
            }
            for block in message["content"]
            if (use := block.get("toolUse"))
        ]
        messages += [message, {"role": "user", "content": results}]


def strands(model, search):
    from strands import Agent, tool

    agent = Agent(model=model, tools=[tool(search)], callback_handler=None)
    return str(agent(QUESTION)).strip()


def strands_bedrock(url, search):
    from strands.models import BedrockModel

    return strands(BedrockModel(model_id=BEDROCK, boto_session=aws_session(), endpoint_url=url), search)


def strands_openai(url, search):
    from strands.models.openai import OpenAIModel

    return strands(OpenAIModel(model_id=GPT, client_args={"base_url": f"{url}/v1", "api_key": KEY}), search)


def llama_index(url, search):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def ask():
        agent = FunctionAgent(llm=OpenAI(model=GPT, api_base=f"{url}/v1", api_key=KEY), tools=[search])
        return await agent.run(QUESTION)

    return str(asyncio.run(ask()))


def smolagents(url, search):
    """This agent answers by calling a tool of its own, `final_answer`."""
    from smolagents import LogLevel, OpenAIModel, Tool, ToolCallingAgent

    class Search(Tool):
        name = "search"
        description = "Search."
        inputs = {"query": {"type": "string", "description": "What to look for."}}  # noqa: RUF012
        output_type = "string"

        def forward(self, query):
            return search(query)

    model = OpenAIModel(GPT, api_base=f"{url}/v1", api_key=KEY)
    return ToolCallingAgent(model=model, tools=[Search()], verbosity_level=LogLevel.OFF).run(QUESTION)


def agent_framework(client_class, url, search):
    from agent_framework import Agent

    async def ask():
        client = client_class(model=GPT, base_url=f"{url}/v1", api_key=KEY)
        return await Agent(client=client, tools=[search]).run(QUESTION)

    return asyncio.run(ask()).text


def agent_framework_chat(url, search):
    from agent_framework.openai import OpenAIChatCompletionClient

    return agent_framework(OpenAIChatCompletionClient, url, search)


def agent_framework_responses(url, search):
    from agent_framework.openai import OpenAIChatClient

    return agent_framework(OpenAIChatClient, url, search)


def langgraph(url, search):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model=GPT, base_url=f"{url}/v1", api_key=KEY).bind_tools([search])

    def think(state):
        return {"messages": [model.invoke(state["messages"])]}

    graph = StateGraph(MessagesState)
    graph.add_node("think", think)
    graph.add_node("tools", ToolNode([search]))
    graph.set_entry_point("think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")
    return graph.compile().invoke({"messages": [("user", QUESTION)]})["messages"][-1].content


def google_adk(url, search):
    from google.adk.agents import Agent
    from google.adk.models import Gemini
    from google.adk.runners import InMemoryRunner
    from google.genai.types import UserContent

    async def ask():
        # Without a client of ours, ADK looks for Google's default credentials.
        agent = Agent(name="clerk", model=Gemini(model=GEMINI, client=gemini_client(url)), tools=[search])
        runner = InMemoryRunner(agent=agent, app_name="shop")
        chat = await runner.session_service.create_session(app_name="shop", user_id="ada")
        events = runner.run_async(user_id="ada", session_id=chat.id, new_message=UserContent(QUESTION))
        return [event async for event in events]

    return asyncio.run(ask())[-1].content.parts[0].text


def crewai(url, search):
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    clerk = Agent(
        role="Clerk",
        goal="Find orders.",
        backstory="Works in a shop.",
        llm=LLM(model=f"openai/{GPT}", base_url=f"{url}/v1", api_key=KEY),
        tools=[tool(search)],
    )
    task = Task(description=QUESTION, expected_output="One sentence.", agent=clerk)
    return Crew(agents=[clerk], tasks=[task], tracing=False).kickoff().raw


AGENTS = {
    agent.__name__: agent
    for agent in (
        google_genai,
        google_genai_async,
        boto3_converse,
        strands_bedrock,
        strands_openai,
        llama_index,
        smolagents,
        agent_framework_chat,
        agent_framework_responses,
        langgraph,
        google_adk,
        crewai,
    )
} | {
    f"{loop.__name__}_{provider}": partial(loop, provider)
    for provider in ("openai", "anthropic", "gemini", "bedrock")
    for loop in (litellm_sync, litellm_async)
}
