"""Two environments that draw their tasks from a seed. One has tools of its own, and one those of an MCP server."""

import random

PEOPLE = [
    "Ann",
    "Ben",
    "Carl",
    "Emma",
    "Fred",
    "Grace",
    "Henry",
    "Julia",
    "Kate",
    "Leo",
    "Mary",
    "Nick",
    "Paul",
    "Ruth",
]
DIRECTORY = {
    person: {"boss": PEOPLE[(index + 3) % len(PEOPLE)], "desk": f"Floor {index % 9 + 1}"}
    for index, person in enumerate(PEOPLE)
}
QUESTIONS = {"boss": "Who manages {}?", "desk": "Where does {} sit?"}

ROOMS = ["kitchen", "hall", "garage", "study", "attic", "cellar", "bedroom", "bathroom", "office", "library"]
COMPLAINTS = {"brighten": "It is too dark in the {}.", "dim": "The glare in the {} hurts my eyes."}


class Office:
    """Asks about a colleague. Its tools come from directory_server.py, and `right_answer` scores it."""

    def reset(self, seed: int) -> str:
        chance = random.Random(seed)
        self.person, fact = chance.choice(PEOPLE), chance.choice(list(QUESTIONS))
        self.answer = DIRECTORY[self.person][fact]
        return QUESTIONS[fact].format(self.person)


class Lights:
    """Complains about a room's light, and gives the reward if exactly that was put right."""

    def reset(self, seed: int) -> str:
        chance = random.Random(seed)
        self.room, self._wanted, self._done = chance.choice(ROOMS), chance.choice(list(COMPLAINTS)), []
        return COMPLAINTS[self._wanted].format(self.room)

    def brighten(self, room: str) -> str:
        """Turn a room's light up.

        Args:
            room: Its name.
        """
        self._done.append(("brighten", room))
        return "Done"

    def dim(self, room: str) -> str:
        """Turn a room's light down.

        Args:
            room: Its name.
        """
        self._done.append(("dim", room))
        return "Done"

    def get_reward(self) -> dict[str, float]:
        return {"reward": self._done == [(self._wanted, self.room)], "changes": len(self._done)}


def right_answer(completions: list, environments: list) -> list[float | None]:
    """Give 1 if an episode in the office ends in the answer. It does not apply to the lights."""
    return [
        float(messages[-1]["content"].strip() == environment.answer) if hasattr(environment, "answer") else None
        for messages, environment in zip(completions, environments, strict=True)
    ]
