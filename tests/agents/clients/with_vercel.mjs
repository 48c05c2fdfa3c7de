// Vercel's AI SDK, with the API in the argument: one question, streamed, and a second one, whole.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const api = process.argv[2];
const weather = tool({
  description: "Today's weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `sun in ${city}`,
});
const settings = {
  model: ({ chat: openai.chat, messages: anthropic }[api] ?? openai)("small"),
  providerOptions: api === "responses" ? { openai: { store: false } } : {},
  system: "Be brief.",
  tools: { weather },
  stopWhen: stepCountIs(9),
};

const messages = [{ role: "user", content: "How is the weather?" }];
const onError = ({ error }) => {
  console.error(error.message);
  process.exit(1);
};
const first = streamText({ ...settings, messages, onError });
console.log(await first.text);
messages.push(...(await first.responseMessages), { role: "user", content: "Once more." });
console.log((await generateText({ ...settings, messages })).text);
