"""The page's Markdown, in a browser."""

import random

import pytest
from page_actions import complete_turn, expect, get_button, get_responses

pytestmark = pytest.mark.browser

# Returns the HTML that is displayed after the text has arrived in `chunks`.
RENDER_MARKDOWN = """async (chunks) => {
    const markdown = new (await import("./assets/markdown.js")).MarkdownView();
    let text = "";
    for (const chunk of chunks) markdown.render((text += chunk));
    for (const bar of markdown.element.querySelectorAll(".code > div")) bar.replaceWith(`[${bar.textContent}]`);
    for (const math of markdown.element.querySelectorAll("math")) math.parentNode.replaceWith(`{${math.textContent}}`);
    return markdown.element.innerHTML.replace(/ (title|target|rel|tabindex)="[^"]*"| class=""/g, "");
}"""
CASES = {
    "# One\ntwo\n\nThree\n===\n***": "<h1>One</h1><p>two</p><h1>Three</h1><hr>",
    "**a *b* c** ~~d~~ ***e*** _f_": (
        "<p><strong>a <em>b</em> c</strong> <del>d</del> <em><strong>e</strong></em> <em>f</em></p>"
    ),
    r"a_b_c, 2*3*4, 5 * 6, \*x\*, **open": "<p>a_b_c, 2*3*4, 5 * 6, *x*, **open</p>",
    r"`*a*` `` b`c `` \(x_1 * y_1\)": r"<p><code>*a*</code> <code>b`c</code> {x1∗y1}</p>",
    "__init__ and __main__.py, x*y + y*z, 2**3 + 4**5": "<p>__init__ and __main__.py, x*y + y*z, 2**3 + 4**5</p>",
    r"C:\Users\_me_\.config\*.txt \\host\_share ..\.git": r"<p>C:\Users\_me_\.config\*.txt \\host\_share ..\.git</p>",
    "这是**粗体**, ~5 or 6~, $5 to $10, $a^2$ &lt;": "<p>这是<strong>粗体</strong>, ~5 or 6~, $5 to $10, {a2} &lt;</p>",
    "$$\na\n- b\n$$\n\n$\\nope$": "{a−b}<p><code>$\\nope$</code></p>",
    "a\n\n    b *c*\n      d": '<p>a</p><div class="code">[text]<pre><code>b *c*\n  d</code></pre></div>',
    "- [x] a\n\n[^1]: b": "<ul><li>☑ <p>a</p></li></ul><p>[^1]: b</p>",
    "```py\nif a < 1\n```": (
        '<div class="code">[py]<pre><code><span class="hljs-keyword">if</span> a &lt; '
        '<span class="hljs-number">1</span></code></pre></div>'
    ),
    "3. a\n   - b\n\n4. c\n\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "````txt\n```\n\n\t# a\n````\nb": '<div class="code">[txt]<pre><code>```\n\n\t# a</code></pre></div><p>b</p>',
    "- a\n  ```\n  b\n    c": '<ul><li><p>a</p><div class="code">[text]<pre><code>b\n  c</code></pre></div></li></ul>',
    "a | b\n--|--:\n`c\\|d` | e": (
        '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td><code>c|d</code></td><td class="right">e</td></tr></tbody></table></div>'
    ),
    "|a|b|\n|-|-|\n|or|`x | y`|": '<div class="code">[text]<pre><code>|a|b|\n|-|-|\n|or|`x | y`|</code></pre></div>',
    "[*a*](https://a.invalid/b_(c)) (https://d.invalid/e).": (
        '<p><a href="https://a.invalid/b_(c)"><em>a</em></a> (<a href="https://d.invalid/e">https://d.invalid/e</a>).</p>'
    ),
}


def test_markdown_renders_to_expected_html(page):
    assert {text: page.evaluate(RENDER_MARKDOWN, [text]) for text in CASES} == CASES


def test_markdown_rendering_is_independent_of_chunking(page):
    rng = random.Random(0)
    parts = [*CASES, *"\n\n\n\n *_`|->#a1.", "\n\n", "\r\n", "  ", "- ", "1. ", "```", "---", "|-|-|", "|a|b|", "==="]
    for _ in range(25):
        text = "".join(rng.choices(parts, k=12))
        assert page.evaluate(RENDER_MARKDOWN, list(text)) == page.evaluate(RENDER_MARKDOWN, [text]), text


def test_deeply_nested_markdown_is_rendered(page):
    for opening, closing in [("> ", ""), ("- ", ""), ("*a ", " a*"), ("[", "]("), ("`", "")]:
        assert "core" in page.evaluate(RENDER_MARKDOWN, [f"{opening * 20_000}core{closing * 20_000}"])


def test_html_and_unsafe_links_render_as_text(page, server):
    image_url = f"{server.url}image.png"
    markup = [
        '<script>document.title = "ran"</script>',
        '<img src="image.png" onerror="document.title = 1">',
        "[a](javascript:document.title=1) [b](JaVaScRiPt:1) [c](data:text/html,1) [d](/api/tags)",
    ]
    fetched_urls = []
    page.on("request", lambda request: fetched_urls.append(request.url))
    complete_turn(page, server, "<b>hi</b>", "\n\n".join([*markup, f"![cat]({image_url})"]))
    expect(get_responses(page).locator("*")).to_have_text([*markup, "Image: cat", "Image: cat"])  # four p and one a
    expect(get_responses(page).get_by_role("link")).to_have_attribute("href", image_url)
    expect(page.locator(".bubble")).to_have_text("<b>hi</b>")
    assert f"{server.url}v1/chat/completions" in fetched_urls and image_url not in fetched_urls


@pytest.mark.parametrize("secure", [True, False])  # plain HTTP from another machine is insecure
def test_code_block_can_be_copied_while_streaming(page, server, secure):
    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate("(value) => { Object.defineProperty(window, 'isSecureContext', { value }) }", secure)
    server.send_delta("```python\nif a < b:\n")
    page.get_by_role("textbox", name="Message").fill("code")
    page.keyboard.press("Enter")
    copy_button = get_button(page, "Copy code").element_handle()
    server.send_delta("    pass")
    expect(page.locator("pre")).to_contain_text("pass")
    copy_button.click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"
