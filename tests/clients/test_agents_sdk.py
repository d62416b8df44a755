"""The OpenAI Agents SDK runs a tool loop over /v1/responses."""

import asyncio
from typing import Literal

import agents
import openai
import pytest

from tests.support.agent import TEXT, calling_then_answering

agents.set_tracing_disabled(True)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_calls_a_tool_and_answers(url, streamed, stored):
    orders = []

    @agents.function_tool
    def order(boxes: Literal[9]) -> str:
        """Orders boxes."""
        orders.append(boxes)
        return "Done"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sesame") as client:
            agent = agents.Agent(
                name="Buyer",
                instructions="Be brief",
                tools=[order],
                model=agents.OpenAIResponsesModel("a", client),
                model_settings=agents.ModelSettings(extra_body=calling_then_answering()),
            )
            if not streamed:
                return await agents.Runner.run(agent, "Hi", auto_previous_response_id=stored)
            result = agents.Runner.run_streamed(agent, "Hi", auto_previous_response_id=stored)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    assert (orders, result.final_output, len(result.raw_responses)) == ([9], TEXT, 2)
