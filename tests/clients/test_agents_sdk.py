"""The OpenAI Agents SDK runs a tool loop over /v1/responses."""

import asyncio
from typing import Literal

import agents
import openai
import pytest
from pydantic import BaseModel

from tests.support.agent import CALL, PIECES, TEXT, calling_then_answering, saying
from tests.support.scripted_model import FIRST_PIECE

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


def test_an_agent_with_an_output_type_still_calls_its_tool(url):
    orders = []

    class Receipt(BaseModel):
        state: Literal["ordered"]

    @agents.function_tool
    def order(boxes: Literal[9]) -> str:
        """Orders boxes."""
        orders.append(boxes)
        return "Done"

    # The penalty holds the answer's brace back behind the call, until the prompt has that too.
    script = saying(*CALL)
    script["logit_bias"] |= {str(ord("{")): 100, str(FIRST_PIECE + PIECES.index(CALL[0])): 50}
    script["logit_bias"] |= {str(ord("<")): -100, str(FIRST_PIECE): -100}

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sesame") as client:
            agent = agents.Agent(
                name="Buyer",
                tools=[order],
                output_type=Receipt,
                model=agents.OpenAIResponsesModel("a", client),
                model_settings=agents.ModelSettings(extra_body=script),
            )
            return await agents.Runner.run(agent, "Hi")

    assert (asyncio.run(run()).final_output, orders) == (Receipt(state="ordered"), [9])
