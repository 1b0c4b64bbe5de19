"""The report of `fix`."""

from unecho.pages.page import Page
from unecho.runs.folder import Run
from unecho.studies.repair.answers.report import answers_page
from unecho.studies.repair.completions.report import fix_page as completions_page


def fix_page(run: Run) -> Page:
    return answers_page(run) if "notes" in run else completions_page(run)
