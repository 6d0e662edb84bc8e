"""Checks that end in each way, for the tests of the program that runs them."""

import os
import time


def passes(device):
    return {"device": device.type}


def crashes(device):
    print("the last words")
    os._exit(139)


def hangs(device):
    time.sleep(600)
