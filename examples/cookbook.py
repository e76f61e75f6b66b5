"""Run a tinker-cookbook recipe on a model that it does not list: python examples/cookbook.py sl_loop KEY=VALUE...

sl_loop and rl_loop look their chat format up by the model's name. This script only makes that format ChatML.
"""

import os
import runpy
import sys

from tinker_cookbook import model_info

if "TINKER_BASE_URL" not in os.environ:
    sys.exit("Set TINKER_BASE_URL to your server, or the SDK will talk to Tinker's hosted service.")
model_info.get_recommended_renderer_name = lambda *_, **__: "qwen3_instruct"
runpy.run_module(f"tinker_cookbook.recipes.{sys.argv.pop(1)}", run_name="__main__")
