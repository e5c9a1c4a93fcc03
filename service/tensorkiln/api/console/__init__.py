"""The web console and the API reference: static pages that use the public routes."""

from fastapi import APIRouter

from tensorkiln.api.console import example, pages

router = APIRouter()
router.include_router(example.router)
router.include_router(pages.router)
