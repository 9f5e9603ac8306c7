"""What some models add to plain attention: rotary tables, recurrent state, experts, media and PEFT's adapters."""
