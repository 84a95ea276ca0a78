"""What the programs in this folder share.

Each uses one framework as its users do, with the URL and the key from the environment. For each
API that the framework speaks, it prints what a stream, a tool loop and a typed answer gave.
"""

import json
import os

from pydantic import BaseModel

MODEL = os.environ["MODEL"]
GREET = "Greet me."
ASK_WEATHER = "Please say weather for Paris."
ASK_LAMP = "Please say lamp."
TOO_LONG = "word " * 8000

_cities = []


class Lamp(BaseModel):
    on: bool


def get_weather(city: str) -> str:
    """Returns the weather in a city."""
    _cities.append(city)
    return "sunny"


def loop_outcome(answer):
    """Returns a tool loop's last answer, with the cities that the tool was called for in it."""
    outcome = {"cities": _cities.copy(), "answer": answer}
    _cities.clear()
    return outcome


def error_of(call):
    """Returns the names of the error's class and of its base classes."""
    try:
        call()
    except Exception as error:  # noqa: BLE001 - the test checks which it is
        return [each.__name__ for each in type(error).__mro__]
    return []


def report(**by_api):
    print("\n" + json.dumps(by_api))
